# Argo CD's health checks for Gleaner's kinds, as a patch of its ConfigMap:
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file argocd-health.yaml
# With Argo CD's Helm chart, put the keys of `data` under `configs.cm`.
data:
  resource.customizations.health.gleaner.dev_OnlineInference: |
    local status, is = obj.status or {}, {}
    for _, condition in ipairs(status.conditions or {}) do is[condition.type] = condition end
    if is.Readable then return {status = "Degraded", message = is.Readable.message} end
    if status.observedGeneration ~= obj.metadata.generation or not is.Ready then
      return {status = "Progressing", message = "the operator has not seen the latest spec"}
    end
    if is.Stalled then return {status = "Degraded", message = is.Stalled.message} end
    local health = "Degraded"
    if is.Ready.status == "True" then health = "Healthy"
    elseif is.Ready.reason == "NotEnforcing" then health = "Suspended"
    elseif is.Reconciling or is.Ready.reason == "Starting" or is.Ready.reason == "NoRouter" then health = "Progressing" end
    return {status = health, message = is.Ready.message}
  resource.customizations.health.gleaner.dev_OfflineInference: |
    local status, is = obj.status or {}, {}
    for _, condition in ipairs(status.conditions or {}) do is[condition.type] = condition end
    if is.Readable then return {status = "Degraded", message = is.Readable.message} end
    if is.Failed and is.Failed.status == "True" then return {status = "Degraded", message = is.Failed.message} end
    if is.Complete and is.Complete.status == "True" then return {status = "Healthy", message = is.Complete.message} end
    if status.observedGeneration ~= obj.metadata.generation or not is.Complete then
      return {status = "Progressing", message = "the operator has not seen the latest spec"}
    end
    local health = "Progressing"
    if obj.spec.suspend then health = "Suspended"
    elseif is.Complete.reason == "CannotCreate" then health = "Degraded" end
    return {status = health, message = is.Complete.message}
  resource.customizations.health.gleaner.dev_ScheduledInference: |
    local status, is = obj.status or {}, {}
    for _, condition in ipairs(status.conditions or {}) do is[condition.type] = condition end
    if is.Readable then return {status = "Degraded", message = is.Readable.message} end
    if status.observedGeneration ~= obj.metadata.generation or not is.Ready then
      return {status = "Progressing", message = "the operator has not seen the latest spec"}
    end
    if is.Ready.status ~= "True" then return {status = "Degraded", message = is.Ready.message} end
    if is.Ready.reason == "Suspended" then return {status = "Suspended", message = is.Ready.message} end
    local last = is.LastJobSucceeded
    if last and last.status == "False" then return {status = "Degraded", message = last.message} end
    return {status = "Healthy", message = is.Ready.message}
  # Training can run for weeks, so a job is healthy while it runs, whether or not it has cores to lend.
  resource.customizations.health.gleaner.dev_TrainingJob: |
    local status, is = obj.status or {}, {}
    for _, condition in ipairs(status.conditions or {}) do is[condition.type] = condition end
    if is.Readable then return {status = "Degraded", message = is.Readable.message} end
    if status.observedGeneration ~= obj.metadata.generation or not is.Lending then
      return {status = "Progressing", message = "the operator has not seen the latest spec"}
    end
    if is.Failed and is.Failed.status == "True" then return {status = "Degraded", message = is.Failed.message} end
    if is.Complete and is.Complete.reason == "CannotCreate" then return {status = "Degraded", message = is.Complete.message} end
    return {status = is.Lending.reason == "InvalidSelector" and "Degraded" or "Healthy", message = is.Lending.message}
