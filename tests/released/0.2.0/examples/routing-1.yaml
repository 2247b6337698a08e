pools:
  llama:
    policy: weighted
    scorers: {prefix: 3, queue: 2, kv: 2}
    selector: {matchLabels: {gpu: h100}}
