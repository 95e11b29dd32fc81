apiVersion: batch/v1
kind: Job
metadata:
  name: gleaner-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "uninstall") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "gleaner.podLabels" (list . "uninstall") | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "gleaner.operatorPod" . | nindent 6 }}
          command: [gleaner-operator, uninstall, --deployment=gleaner-operator, --timeout={{ .Values.uninstall.timeout }}]
