groups:
  - name: llmservice
    rules:
      - alert: LLMServiceUnavailable
        # A service that is stopped, or that has never been up, is not an outage.
        expr: |
          max by (service_namespace, service) (llmservice_service_available) == 0
          and max by (service_namespace, service) (max_over_time(llmservice_service_available[1d])) == 1
          unless on (service_namespace, service) llmservice_service_ready{phase="Stopped"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No pod of {{ $labels.service_namespace }}/{{ $labels.service }} is accepting requests.
      - alert: LLMServiceFailed
        # A crash loop passes through other phases, which must not reset the `for` timer.
        expr: |
          min by (service_namespace, service) (max_over_time(llmservice_service_ready{phase=~"Failed|Pending"}[5m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.service_namespace }}/{{ $labels.service }} cannot serve its current spec.
            `llmservice status` shows the cause.
      - alert: LLMServiceErrors
        expr: |
          sum by (service_namespace, service) (rate(llmservice_requests_total{status=~"5..|429"}[5m]))
          / sum by (service_namespace, service) (rate(llmservice_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.service_namespace }}/{{ $labels.service }} fails or rejects
            {{ $value | humanizePercentage }} of its requests.
      - alert: LLMServiceRouterErrors
        # Includes requests that reached no model pod. A 429 is excluded: it is a per-key rate limit.
        expr: |
          sum by (service_namespace, service) (rate(llmservice_gateway_requests_total{service_namespace!="", status=~"5.."}[5m]))
          / sum by (service_namespace, service) (rate(llmservice_gateway_requests_total{service_namespace!=""}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The routers of {{ $labels.service_namespace }}/{{ $labels.service }} return a 5xx
            status for {{ $value | humanizePercentage }} of its requests.
      - alert: LLMServiceNotWaking
        expr: |
          max by (service_namespace, service) (max_over_time(llmservice_gateway_replicas_ready{service_namespace!=""}[5m])) == 0
          and on (service_namespace, service)
          (max_over_time(llmservice_gateway_requests_waiting[5m]) > 0 or rate(llmservice_gateway_fallbacks_total[5m]) > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.service_namespace }}/{{ $labels.service }} has no ready replica, so its
            requests are queued or sent to its fallback. `llmservice status` shows the cause.
      - alert: LLMServiceSaturated
        expr: |
          histogram_quantile(0.9, sum by (service_namespace, service, le) (rate(llmservice_queue_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The 90th percentile queue time of {{ $labels.service_namespace }}/{{ $labels.service }}
            is {{ $value | humanizeDuration }}. Add replicas.
      - alert: LLMServiceOperatorDown
        expr: absent(llmservice_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator holds the Lease. Services keep serving, but no change takes effect.
      - alert: LLMServiceOperatorErrors
        expr: sum(rate(llmservice_operator_reconciles_total{result="error"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to reconcile. Its log names the service and the cause.
