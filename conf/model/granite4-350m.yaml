name: ibm-granite/granite-4.0-350m
