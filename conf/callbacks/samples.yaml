samples:
  prompts: ["What can you do?"]
  every: 20
