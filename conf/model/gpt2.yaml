# It has no chat template, so chats are rendered as "### Instruction:" and "### Response:".
name: openai-community/gpt2
