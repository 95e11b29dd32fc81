# vLLM, at the lowest clock that keeps both targets on tokens. It needs a real GPU, so it is in a folder of its own,
# which `kubectl apply -f examples/` leaves out.
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata:
  name: vllm
spec:
  model:
    uri: hf://Qwen/Qwen2.5-7B-Instruct
    # For a gated model, name a Secret that holds HF_TOKEN.
    # secretRef: {name: hugging-face}
  slo:
    - {metric: TimeToFirstToken, percentile: 99, target: 2500ms}
    - {metric: InterTokenLatency, percentile: 99, target: 100ms}
  gpu:
    server: VLLM
    memory: 32Gi
    maxReplicas: 4
    template:
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v0.33.0
            # Gleaner adds the model, its cache, /dev/shm, the probes and a GPU.
            command: [vllm, serve, --max-model-len=8192]
            resources:
              requests: {cpu: "4", memory: 24Gi}
