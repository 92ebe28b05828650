# Needs the mlflow extra. Without logger.tracking_uri, runs go to outputs/mlflow/.
name: mlflow
experiment: ${oc.env:MLFLOW_EXPERIMENT_NAME,cogexp}
