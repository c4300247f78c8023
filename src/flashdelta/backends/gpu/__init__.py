"""What the GPU back ends run on: views of a call's tensors, programs of launches, and their scratch memory."""
