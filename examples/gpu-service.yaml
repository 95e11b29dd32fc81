# Triton on the GPU type that does its work for the least energy, at the lowest clock that keeps the target.
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata:
  name: ranker
spec:
  profile: ranker
  slo:
    - {metric: Latency, percentile: 99, target: 3s}
  gpu:
    server: Triton
    minReplicas: 1
    # Raise it, and the energy plan adds replicas as the load grows.
    maxReplicas: 1
    template:
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: triton
            image: nvcr.io/nvidia/tritonserver:25.10-py3
            command: [tritonserver, --model-repository=/models]
            readinessProbe: {httpGet: {path: /v2/health/ready, port: 8000}, timeoutSeconds: 5}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts: [{name: models, mountPath: /models}]
        volumes:
          # Put your model repository here.
          - {name: models, emptyDir: {}}
---
apiVersion: gleaner.dev/v1alpha1
kind: ModelProfile
metadata:
  name: ranker
spec:
  source: Made up, to match the lab's simulated GPU. Leave it out to have one learned, or run gleaner profile.
  gpus:
    - product: NVIDIA-A100-SXM4-40GB
      idleWatts: 55
      points:
        - {clockMHz: 510, requestsPerSecond: 3.6, latency: 276ms, watts: 87}
        - {clockMHz: 810, requestsPerSecond: 5.7, latency: 174ms, watts: 136}
        - {clockMHz: 1110, requestsPerSecond: 7.9, latency: 127ms, watts: 207}
        - {clockMHz: 1410, requestsPerSecond: 10.0, latency: 100ms, watts: 300}
    - product: Tesla-V100-SXM2-16GB
      idleWatts: 45
      points:
        - {clockMHz: 900, requestsPerSecond: 3.5, latency: 286ms, watts: 150}
        - {clockMHz: 1530, requestsPerSecond: 6, latency: 167ms, watts: 290}
