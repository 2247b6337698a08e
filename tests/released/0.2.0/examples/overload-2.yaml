pools:
  llama:
    flowControl: {maxRequests: 2000, timeoutMs: 30000}
