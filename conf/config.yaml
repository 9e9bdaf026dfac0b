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
    template: |
      Quantizes a model, and says whether to ship it, where it loses accuracy, and how
      fast it is.

        quantscope +experiment=quantize model=resnet18 data=photos
        quantscope +experiment=quantize model=custom model.path=float.onnx \
            data=custom data.path=x.npz data.label=y
        quantscope +experiment=compare 'models=[float.onnx,int8.onnx]' \
            data=custom data.path=x.npz data.label=y

      Experiments, chosen with +experiment=NAME:
      $EXPERIMENTS

      Config groups, chosen with GROUP=OPTION:
      $APP_CONFIG_GROUPS

        KEY=VALUE                 Sets a config key, as in limits.min_sqnr_db=25
        ++stages.ID.OPTION=VALUE  Sets any option of a stage
        -m, --multirun            Runs a job for each value, as in -m device=cpu,cuda
        --config-dir DIR          Adds a folder of your own configs
        --cfg job                 Prints the config, and runs nothing

      `quantscope report` reads and compares stored reports, and `quantscope cache`
      lists or clears the cache. `python -m pipeline` is the same as `quantscope`.
