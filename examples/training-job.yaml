# A stand-in for a trainer: it reserves six CPUs and leaves them idle. To make it busy, and idle again:
#   kubectl exec job/trainer-train -- touch /tmp/busy
#   kubectl exec job/trainer-train -- rm /tmp/busy
#
# To adopt pods that Kubeflow, JobSet or anything else runs, replace `template` with a selector:
#   selector: {matchLabels: {job: llama}}
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata:
  name: trainer
spec:
  minCoresPerPod: 1
  warmup: 10s
  template:
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: trainer
          image: docker.io/library/busybox:1.37
          command:
            - sh
            - -c
            - |
              spin() { while [ -e /tmp/busy ]; do :; done; }
              while sleep 1; do
                if [ -e /tmp/busy ]; then spin & spin & spin; wait; fi
              done
          resources:
            limits: {cpu: 6, memory: 128Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
