# Flux health checks for LLMService and LLMPool. Add these fields to the Kustomization that applies
# them. Flux evaluates the expressions only once status.observedGeneration is current.
spec:
  wait: true
  timeout: 30m
  healthCheckExprs:
    - apiVersion: llmservice.dev/v1alpha1
      kind: LLMService
      failed: &failed >-
        status.phase == 'Failed'
        || status.conditions.exists(c, c.type == 'RouteAccepted' && c.status == 'False')
      current: &current >-
        status.phase in ['Ready', 'Idle', 'Stopped']
        && status.conditions.all(c, c.type != 'RouteAccepted' || c.status == 'True')
    - apiVersion: llmservice.dev/v1alpha1
      kind: LLMPool
      failed: *failed
      current: *current
