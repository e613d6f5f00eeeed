from despina_backends.stages.talk import TalkStage

TritonPythonModel = TalkStage
