# One base model and two LoRA adapters. A request picks one by its `model`: qwen, sql or support.
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: tuned
spec:
  model:
    pvc: {claimName: models}
    path: Qwen2.5-7B-Instruct
    adapters:
      - {name: sql, path: adapters/sql}
      - {name: support, path: adapters/support}
  gpu: {type: A10}
  env:
    - {name: MODEL_ID, value: qwen}
