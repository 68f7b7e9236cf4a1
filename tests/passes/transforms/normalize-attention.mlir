// PASSES: normalize-attention

// CHECK-LABEL: func.func @main
// CHECK: torch.operator "stridewise.fold"{{.*}}attention_delta
// CHECK: torch.operator "stridewise.attention_gradients"{{.*}}causal = 1
// CHECK-NOT: attention_backward
!t = !torch.vtensor<[1,2,16,8],f16>
func.func @main(%dy: !t, %q: !t, %k: !t, %v: !t, %y: !t) -> (!t, !t, !t) {
  %none = torch.constant.none
  %causal = torch.constant.bool true
  %scale = torch.constant.float 5.0e-01
  %0:3 = torch.operator "torch.stridewise.attention_backward"(%dy, %q, %k, %v, %y, %none, %causal, %scale) : (!t, !t, !t, !t, !t, !torch.none, !torch.bool, !torch.float) -> (!t, !t, !t)
  return %0#0, %0#1, %0#2 : !t, !t, !t
}
