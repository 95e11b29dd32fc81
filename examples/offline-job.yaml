# Embeds a JSONL file on the lent cores that online services leave.
apiVersion: gleaner.dev/v1alpha1
kind: OfflineInference
metadata:
  name: corpus
spec:
  model: {uri: "hf://Xenova/all-MiniLM-L6-v2", file: onnx/model_quantized.onnx, task: Embedding}
  input: {uri: "file:///corpus/texts.jsonl", column: text}
  output: {uri: "pvc://results/embeddings", keepColumns: [id]}
  maxWorkers: 1
  memory: 512Mi
  pod:
    volumes: [{name: corpus, configMap: {name: corpus}}]
    volumeMounts: [{name: corpus, mountPath: /corpus}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: results
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: corpus
data:
  texts.jsonl: |
    {"id": 1, "text": "A cat sleeps on the sofa."}
    {"id": 2, "text": "The kitten is napping on a couch."}
    {"id": 3, "text": "Interest rates rose again in March."}
    {"id": 4, "text": "Gleaners gather the grain that the harvest leaves behind."}
    {"id": 5, "text": "The data loader decodes the next batch while the GPU works."}
    {"id": 6, "text": "A lower clock does the same work for less energy."}
    {"id": 7, "text": "The night train to Vienna leaves at ten."}
    {"id": 8, "text": "Knead the dough until it is smooth."}
