name: allenai/OLMo-2-0425-1B-Instruct
