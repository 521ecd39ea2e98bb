// Registers every operator.
#include "cell_ops.h"
#include "layer_backward_op.h"
#include "layer_ops.h"
#include "nearops/torch/library.h"

void nearops::torch::register_operators(Library& library) {
  library.add<rnn::cell_op>(
      "cell(Tensor input, Tensor hidden, Tensor state, Tensor? input_bias, Tensor? hidden_bias, bool lstm) "
      "-> (Tensor, Tensor)");
  library.add<rnn::cell_backward_op>(
      "cell_backward(Tensor input, Tensor hidden, Tensor state, Tensor? input_bias, Tensor? hidden_bias, "
      "Tensor? grad_h, Tensor? grad_c, bool lstm, bool need_input, bool need_hidden, bool need_state, bool "
      "need_sums) -> (Tensor, Tensor, Tensor, Tensor)");
  const std::string normed =
      "Tensor input, Tensor? hidden, Tensor state, Tensor? input_weight, Tensor? hidden_weight, Tensor? "
      "bias, "
      "Tensor? cell_weight, Tensor? cell_bias";
  library.add<rnn::norm_cell_op>("norm_cell(" + normed +
                                 ", float eps, float update_bias) -> (Tensor, Tensor)");
  library.add<rnn::norm_cell_backward_op>(
      "norm_cell_backward(" + normed +
      ", Tensor? grad_h, Tensor? grad_c, float eps, float update_bias, bool need_input, "
      "bool need_hidden, bool need_state, bool need_sums) -> (Tensor, Tensor, Tensor, Tensor)");
  library.add<rnn::tf32_product_op>("tf32_product(Tensor left, Tensor right) -> Tensor");
  library.add<rnn::sequence_op>(
      "sequence(Tensor gates, Tensor weight, Tensor? bias, Tensor first_h, Tensor? first_c, Tensor? idle, "
      "Tensor? reset, bool reverse, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.add<rnn::sequence_op>(
      "sequence_from_nothing(Tensor gates, Tensor weight, Tensor? bias, Tensor first_h, Tensor? first_c, "
      "Tensor? idle, Tensor? reset, bool reverse, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor, "
      "Tensor)");  // which differs in its derivative
  const std::string layer =
      "Tensor x, Tensor input_weight, Tensor hidden_weight, Tensor? input_bias, Tensor? hidden_bias, "
      "Tensor? reverse_input_weight, Tensor? reverse_hidden_weight, Tensor? reverse_input_bias, Tensor? "
      "reverse_hidden_bias, "
      "Tensor? first_h, Tensor? first_c, Tensor? idle, Tensor? reset";
  library.add<rnn::layer_op>("layer(" + layer +
                             ", bool lstm, bool allow_tf32, bool pads, bool keeps) -> (Tensor, Tensor, "
                             "Tensor, Tensor, Tensor, Tensor)");
  library.add<rnn::stack_op>(
      "stack(Tensor x, Tensor? first_h, Tensor? first_c, Tensor? reset, Tensor[] weights, int layers, bool "
      "bidirectional, bool lstm, bool allow_tf32, bool pads) -> (Tensor, Tensor, Tensor)");
  library.add<rnn::layer_backward_op>(
      "layer_backward(" + layer +
      ", Tensor gates, Tensor h, Tensor kept, Tensor? grad_out, Tensor? grad_last_h, Tensor? grad_last_c, "
      "bool lstm, bool allow_tf32, bool pads, bool need_x, bool need_input_weights, bool "
      "need_hidden_weights, bool need_biases, bool need_first_h) -> (Tensor, Tensor, Tensor, Tensor, Tensor, "
      "Tensor, Tensor)");
  library.add<rnn::sequence_backward_op>(
      "sequence_backward(Tensor gates, Tensor weight, Tensor? bias, Tensor first_h, Tensor? first_c, Tensor? "
      "idle, Tensor? reset, Tensor h, Tensor? c, Tensor hidden, Tensor? grad_h, Tensor? grad_last_h, Tensor? "
      "grad_last_c, bool reverse, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor)");
}
