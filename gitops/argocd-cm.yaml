# Argo CD health checks for LLMService and LLMPool. This is a merge patch:
#   kubectl patch configmap argocd-cm -n argocd --type=merge --patch-file=gitops/argocd-cm.yaml
data:
  resource.customizations.health.llmservice.dev_LLMService: &check |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, route = conditions.Ready, conditions.RouteAccepted

    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has not reconciled this spec yet."}
    end
    if status.phase == "Failed" then
      return {status = "Degraded", message = ready.message}
    end
    if route ~= nil and route.status == "False" then
      return {status = "Degraded", message = route.message}
    end
    if ready.reason == "CanaryPaused" then
      return {status = "Suspended", message = ready.message}
    end
    -- Stopped is replicas: 0, which is as the spec asks.
    if ready.status ~= "True" and status.phase ~= "Stopped" then
      return {status = "Progressing", message = ready.message}
    end
    if route ~= nil and route.status ~= "True" then
      return {status = "Progressing", message = route.message}
    end
    return {status = "Healthy", message = ready.message}
  resource.customizations.health.llmservice.dev_LLMPool: *check
