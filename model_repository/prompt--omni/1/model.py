from despina_backends.stages.prompt import PromptStage

TritonPythonModel = PromptStage
