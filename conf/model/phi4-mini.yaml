name: microsoft/Phi-4-mini-instruct
