# Sentence embeddings on a core that training lends. From inside the cluster:
#   curl http://minilm/v1/embeddings --json '{"input": "Hello"}'
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata:
  name: minilm
spec:
  model: {uri: "hf://Xenova/all-MiniLM-L6-v2", file: onnx/model_quantized.onnx, task: Embedding}
  slo:
    # Loose enough for the lab's emulated CPUs. On real ones, try 200ms.
    - {metric: Latency, percentile: 99, target: 30s}
  cpu:
    coresPerReplica: {min: 1, max: 1}
    # So that the lab's small node has a core left for the offline job.
    maxReplicas: 1
    memory: 512Mi
