# Your own model.
# Use with: model=custom model.factory=my_net.build model.path=best.pt data=custom ...
factory: null        # dotted path of a function or class that returns the nn.Module
path: null           # the factory's checkpoint; or, with no factory, an .onnx or .pt2 file
trust_pickle: false  # true lets `path` hold Python objects or a whole model, which can run code
cut: auto            # the module after which a detector's post-processing stays in Python, or false
names: null          # maps its layer names to the reference's: [[own, reference], ...], or a YAML or JSON file
