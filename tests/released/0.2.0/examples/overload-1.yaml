pools:
  - name: llama
    endpoints: [gpu-1:8000, gpu-2:8000]
    objectives: {chat: 10, batch: -1}
