# A plain Job that knows nothing of stallwatch but the label, which its namespace could have instead.
# It needs the chart's injection.enabled, and meets the `restricted` Pod Security level. Replace the image and the command.
apiVersion: batch/v1
kind: Job
metadata:
  name: sft
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {stallwatch.io/watch: "true"}
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: localhost/training:1
          command: [torchrun, --standalone, --nproc-per-node=2, train.py]
          resources:
            limits: {nvidia.com/gpu: 2}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
