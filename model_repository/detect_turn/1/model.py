from despina_backends.stages.detect_turn import DetectTurnStage

TritonPythonModel = DetectTurnStage
