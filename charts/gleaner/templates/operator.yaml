apiVersion: apps/v1
kind: Deployment
metadata:
  name: gleaner-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "gleaner.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gleaner.podLabels" (list . "operator") | nindent 8 }}
    spec:
      {{- include "gleaner.operatorPod" . | nindent 6 }}
          command: [gleaner-operator, --lease-duration={{ .Values.operator.leaseDuration }}]
          {{- include "gleaner.endpoints" (list "metrics" 9090) | nindent 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gleaner.selector" (list . "operator") | nindent 14 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gleaner-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "operator") | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "gleaner.selector" (list . "operator") | nindent 6 }}
