# A model in a COS bucket, on DeepSpeed with int8 weights. First:
#   kubectl create secret generic cos --from-literal=SecretId=... --from-literal=SecretKey=...
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: llama
spec:
  image: angel-deepspeed
  model:
    goosefs:
      bucket: models-1250000000
      url: https://cos.ap-guangzhou.myqcloud.com
      secretName: cos
    path: Llama-2-13b-chat-hf
  gpu: {type: V100}
  env:
    - {name: DS_DTYPE, value: int8}
