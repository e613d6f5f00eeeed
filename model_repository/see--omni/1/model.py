from despina_backends.stages.see import SeeStage

TritonPythonModel = SeeStage
