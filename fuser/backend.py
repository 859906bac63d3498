"""The torch.compile backend. torch imports this module when it first looks up the name "fuser"."""

from fuser.capture.torch_compat.frames import hook_in
from fuser.compiled_graph import compile_graph

hook_in(compile_graph)
