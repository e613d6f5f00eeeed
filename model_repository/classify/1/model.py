from despina_backends.stages.classify import ClassifyStage

TritonPythonModel = ClassifyStage
