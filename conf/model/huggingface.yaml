# Any Hugging Face model, by its name on the hub or the folder that `save_pretrained` wrote.
# Use with: model=huggingface model.name=google/vit-base-patch16-224 data=custom ...
name: ???
factory:
  _target_: pipeline.models.hub.huggingface
  task: null                # the transformers class to load. null: the class in the model's config
  trust_remote_code: false  # true runs the Python files in the model's repository
path: null                  # your own checkpoint for this model
