# A Grafana dashboard. The chart converts it to JSON.
uid: llmservice
title: LLM services
schemaVersion: 39
refresh: 30s
time: {from: now-3h, to: now}
templating:
  list:
    - {name: source, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &source {type: prometheus, uid: $source}
      query: label_values(llmservice_service_available, service_namespace)
      refresh: 2
    - name: service
      type: query
      datasource: *source
      query: label_values(llmservice_service_available{service_namespace=~"$namespace"}, service)
      refresh: 2
      multi: true
      includeAll: true
panels:
  - title: Ready
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}}"
        expr: >-
          max by (service) (llmservice_service_ready{service_namespace=~"$namespace", service=~"$service"})
  - title: Requests
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: reqps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} {{status}}"
        expr: >-
          sum by (service, status) (rate(llmservice_requests_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
  - title: Tokens per second
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} generated"
        expr: >-
          sum by (service) (rate(llmservice_generated_tokens_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{service}} prompt"
        expr: >-
          sum by (service) (rate(llmservice_prompt_tokens_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
  - title: Running and queued requests
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} running"
        expr: >-
          sum by (service) (llmservice_requests_running{service_namespace=~"$namespace", service=~"$service"})
      - refId: B
        legendFormat: "{{service}} queued"
        expr: >-
          sum by (service) (llmservice_requests_waiting{service_namespace=~"$namespace", service=~"$service"})
  - title: Time to first token, p95
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}}"
        expr: >-
          histogram_quantile(0.95, sum by (service, le) (rate(llmservice_first_token_seconds_bucket{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval])))
  - title: Request duration, p95
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}}"
        expr: >-
          histogram_quantile(0.95, sum by (service, le) (rate(llmservice_reply_seconds_bucket{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval])))
  - title: KV cache usage, maximum over pods
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}}"
        expr: >-
          max by (service) (llmservice_cache_usage_ratio{service_namespace=~"$namespace", service=~"$service"})
  - title: Prefix cache hit rate
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}}"
        expr: >-
          sum by (service) (rate(llmservice_cached_prompt_tokens_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
          / sum by (service) (rate(llmservice_prompt_tokens_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
  - title: Operator reconciles per second
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: ops, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{result}}"
        expr: >-
          sum by (result) (rate(llmservice_operator_reconciles_total[$__rate_interval]))
  - title: Router responses by API key
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: reqps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} {{key}} {{status}}"
        expr: >-
          sum by (service, key, status) (rate(llmservice_gateway_requests_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
  - title: Tokens per second by API key
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} {{key}} generated"
        expr: >-
          sum by (service, key) (rate(llmservice_gateway_completion_tokens_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{service}} {{key}} prompt"
        expr: >-
          sum by (service, key) (rate(llmservice_gateway_prompt_tokens_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
  - title: Router demand, queued requests and ready replicas
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} demand"
        expr: >-
          sum by (service) (llmservice_gateway_demand{service_namespace=~"$namespace", service=~"$service"})
      - refId: B
        legendFormat: "{{service}} queued"
        expr: >-
          sum by (service) (llmservice_gateway_requests_waiting{service_namespace=~"$namespace", service=~"$service"})
      - refId: C
        legendFormat: "{{service}} replicas"
        expr: >-
          max by (service) (llmservice_gateway_replicas_ready{service_namespace=~"$namespace", service=~"$service"})
  - title: Router retries, stream resumes and fallbacks
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: reqps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{service}} retried"
        expr: >-
          sum by (service) (rate(llmservice_gateway_retries_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{service}} resumed"
        expr: >-
          sum by (service) (rate(llmservice_gateway_resumes_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
      - refId: C
        legendFormat: "{{service}} fallback"
        expr: >-
          sum by (service) (rate(llmservice_gateway_fallbacks_total{service_namespace=~"$namespace", service=~"$service"}[$__rate_interval]))
