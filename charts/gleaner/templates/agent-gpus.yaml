{{- if .Values.gpus.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gleaner-agent-gpus
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "agent-gpus") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gleaner.selector" (list . "agent-gpus") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gleaner.podLabels" (list . "agent-gpus") | nindent 8 }}
      annotations: {kubectl.kubernetes.io/default-container: agent}
    spec:
      {{- include "gleaner.agentPod" . | nindent 6 }}
      # NVML lists only the processes that its caller can see, and the watchdog must be able to kill the agent.
      hostPID: true
      {{- include "gleaner.affinity" (list . .Values.gpus.nodeLabels) | nindent 6 }}
      {{- include "gleaner.fields" (pick .Values.gpus "nodeSelector") | nindent 6 }}
      securityContext: {runAsUser: 0, runAsGroup: 0}
      # Locking a clock needs CAP_SYS_ADMIN and the GPUs' device files, without taking a GPU.
      containers:
        - name: agent
          command:
            - gleaner-agent
            - gpus
            - --state=/state
            - --period={{ .Values.gpus.period }}
            - --lower-after={{ .Values.gpus.lowerAfter }}
            {{- range .Values.gpus.driverRoots }}
            - --driver-root=/host{{ . }}
            {{- end }}
          {{- include "gleaner.agentContainer" . | nindent 10 }}
          {{- include "gleaner.endpoints" (list "metrics" 9090) | nindent 10 }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
        - name: watchdog
          command:
            - gleaner-agent
            - watchdog
            - --state=/state
            - --timeout={{ .Values.watchdog.timeout }}
            {{- range .Values.gpus.driverRoots }}
            - --driver-root=/host{{ . }}
            {{- end }}
          {{- include "gleaner.agentContainer" . | nindent 10 }}
          {{- include "gleaner.endpoints" (list "watchdog" 9091) | nindent 10 }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: state, hostPath: {path: /run/gleaner/gpus, type: DirectoryOrCreate}}
        # The whole root, since a driver container may mount its own under it later.
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ .Values.kubeletRoot }}/pod-resources, type: Directory}}
{{- end }}
