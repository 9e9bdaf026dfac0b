# Any Hugging Face model, by its name on the hub or the folder that `save_pretrained` wrote.
# Use with: model=huggingface model.name=google/vit-base-patch16-224 data=custom ...
name: ???
factory:
  _target_: pipeline.models.hub.huggingface
  task: null                # a class of transformers; null: the one that the model's config names
  trust_remote_code: false  # true runs the Python files in the model's repository
path: null                  # a checkpoint of your own for it
