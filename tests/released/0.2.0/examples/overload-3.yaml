flowControl:
  sessions: {maxWaitMs: 300000, idleMs: 15000}   # these are the defaults, so {} does the same
