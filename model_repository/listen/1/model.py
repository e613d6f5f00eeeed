from despina_backends.stages.listen import ListenStage

TritonPythonModel = ListenStage
