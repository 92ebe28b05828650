# 15,000 instructions with human answers, from the Hugging Face Hub (CC BY-SA 3.0).
path: databricks/databricks-dolly-15k
