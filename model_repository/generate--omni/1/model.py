from despina_backends.stages.generate import GenerateStage

TritonPythonModel = GenerateStage
