# Direct preference optimization, on rows with a chosen and a rejected answer.
name: dpo
