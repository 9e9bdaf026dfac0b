# timm's ImageNet ResNet-18, downloaded on first use (45 MB). Use with: model=resnet18 data=photos
factory:
  _target_: timm.create_model
  model_name: resnet18.a1_in1k
  pretrained: true
path: null
