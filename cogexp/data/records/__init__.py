"""From rows to records: plain text, or chats in OpenAI's shape."""
