# The root config. An experiment adds `name` and `stages`.
defaults:
  - _self_
  - model: digits
  - data: digits
  - recipe: default
  - runtime: onnxruntime
  - device: cpu
  - target: example

name: null
output_root: outputs
seed: 0
task: auto       # what the outputs mean: classification | binary | multilabel | segmentation | tagging |
                 # regression | embedding | detection | speech | none | the dotted path of your own
metrics: []      # more metrics: kl | cosine | mse | l1 | the dotted path of your own function
show_samples: false  # put the worst samples' pictures and texts in the report
threads: null    # null: as many as torch picks, which is one for each physical core
cache: true      # reuse the models that earlier runs and jobs made
cache_dir: null  # null: .cache in the output root
cache_limit_gb: 10
fail_on: never   # exit 3 on findings of this severity: never | error | warning
limits:          # exit 3 when the model breaks one of these, or its figure was not measured
  model: null              # null: the model to ship, which is the last one that is scored
  max_accuracy_drop: null  # a fraction: 0.01 is one point
  min_agreement: null
  min_sqnr_db: null
  min_speedup: null
  max_partitions: null
  max_size_mb: null
  # These three take any measurement by its name, as in ++limits.max_drop.f1=0.01
  min: null
  max: null
  max_drop: null
junit: null      # a file to write the stages and gates to, as JUnit XML
profiler:
  kind: null     # to profile stages: cpu_memory | gpu_memory | memray | torch
  stages: null   # null: all but those that measure time
stages: {}

hydra:
  help:
    app_name: quantscope
    template: |
      Makes an int8 model, and finds where it loses accuracy, where it runs, and whether it is faster.

        quantscope +experiment=quantize
        quantscope +experiment=quantize model=custom model.path=float.onnx \
            data=custom data.path=x.npz data.label=y
        quantscope +experiment=quantize model=timm model.name=resnet18.a1_in1k \
            data=custom data.path=photos/
        quantscope +experiment=qat_vs_float
        quantscope +experiment=ptq_vs_float model=custom model.factory=my_net.build \
            model.path=best.pt data=custom data.path=x.npz data.label=y
        quantscope +experiment=compare 'models=[float.onnx,int8.onnx]' \
            data=custom data.path=x.npz data.label=y
        quantscope +experiment=compare data=custom data.path=x.npz data.label=y \
            'models=[{factory:my_net.build,path:best.pt},int8.pt2]'
        quantscope +experiment=compare 'models=[model,int8.onnx]' model=resnet18 data=photos
        quantscope +experiment=troubled
        quantscope +experiment=tune stages.tuned.min_sqnr_db=40
        quantscope +experiment=ptq_vs_float limits.min_sqnr_db=25 limits.min_speedup=1.2
        quantscope -m +experiment=latency device=cpu,cuda,mps
        quantscope --config-dir my_configs +experiment=mine

      compare takes models that exist already, the reference first. Each is a path, a mapping of
      load_model's options, or the word `model` for the model group's entry.

      Choose from these groups with group=option:

      $APP_CONFIG_GROUPS
      Set any option of a stage with ++stages.ID.OPTION=VALUE. Print the config with --cfg job.
      Read and compare stored reports with quantscope report, and the cache with quantscope cache.
      python -m pipeline is the same command as quantscope.
