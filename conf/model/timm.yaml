# Any timm model, downloaded on first use.
# Use with: model=timm model.name=resnet50.a1_in1k data=custom ...
name: ???
factory:
  _target_: pipeline.models.hub.timm
  pretrained: true
path: null  # your own checkpoint for this model
