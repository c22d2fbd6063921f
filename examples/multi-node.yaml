# One model across two nodes of eight H20s each, read from CFS Turbo.
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: deepseek
spec:
  model:
    cfs: {host: 10.0.0.8, fsid: a1b2c3d4, turbo: true}
    path: DeepSeek-V3
  gpu: {type: H20, count: 8}
  nodes: 2
  podTemplate:
    spec:
      tolerations:
        - {key: dedicated, value: inference, effect: NoSchedule}
