from despina_backends.stages.vocode import VocodeStage

TritonPythonModel = VocodeStage
