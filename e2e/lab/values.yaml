# The chart's values in the lab, whose one node is tainted, slow and offline.
image:
  pullPolicy: Never
huggingFaceEndpoint: http://10.77.0.1:8080
operator:
  replicas: 1
  leaseDuration: 2m
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
router:
  replicas: 1
cores:
  period: 100ms
  progressPeriod: 150ms
  evictAfter: 3m
  maxThreads: 128
gpus:
  period: 1s
  lowerAfter: 5s
watchdog:
  timeout: 20s
monitoring:
  serviceMonitors: {enabled: true, interval: 5s}
  alerts: {enabled: true}
  dashboards: {enabled: true}
networkPolicies:
  enabled: true
