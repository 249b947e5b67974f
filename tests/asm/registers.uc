=== scopes shadow, and registers are reused
.reg x
immed[x, 1]
.begin
    .reg x
    immed[x, 2]
    .local x y
        immed[x, 3]
        immed[y, 4]
        alu[$0, x, +, y]
    .endlocal
    alu[$0, --, B, x]
.end
.reg later
immed[later, 5]
alu[$0, x, +, later]
br[firmware_done#]
=== placement
.reg any
.areg first 7
.breg second
immed[first, 1]
immed[second, 2]
alu[any, first, +, second]
alu[gprB_0, any, +, second]
br[firmware_done#]
=== transfer registers and signals
.reg $a $b $c $wide[2]
.xfer_order $c $a
.sig in, out
mem[read32, $c, *l$index1[2], 0, 2], sig_done[in]
immed[$b, 0]
mem[write32, $b, *l$index1[2], 8, 1], ctx_swap[out]
ctx_arb[in]
alu[$wide[1], --, B, $a]
br[firmware_done#]
=== a value that a helper must not destroy
.reg kept, lost
immed[kept, 1]
immed[lost, 2]
alu[gprB_22, kept, +, lost]
br[firmware_lookup#], defer[1]
    load_addr[gprB_0, back#]
back#: alu[gprA_0, --, B, kept]
br[firmware_done#]
=== a value that a subroutine must not destroy
.reg kept, link
immed[kept, 1]
br[routine#], defer[1]
    load_addr[link, back#]
back#: alu[$0, --, B, kept]
br[firmware_done#]
routine#:
.local scratch
    immed[scratch, 2]
    alu[$1, --, B, scratch]
.endlocal
rtn[link]
=== three registers that each pair with the other two
.reg Q R S T
alu[T, Q, +, R]
alu[T, T, +, Q]
alu[T, R, +, S]
alu[T, Q, +, S]
=== a conflict with a placement
.areg x
alu[x, x, +, gprA_1]
=== too many at once
#define_eval N 0
#while (N < 47)
    .reg r/**/N
    immed[r/**/N, N]
    #define_eval N (N + 1)
#endloop
#while (N > 0)
    #define_eval N (N - 1)
    alu[--, --, B, r/**/N]
#endloop
=== a command that needs an order
.reg $a $b
mem[read32, $a, *l$index1[2], 0, 2], ctx_swap[sig1]
=== orders that contradict each other
.xfer_order $a $b
.xfer_order $b $a
=== out of scope
.begin
.reg x
.end
immed[x, 0]
=== declared twice
.reg x X
=== scopes that do not nest
.begin
.local x
.end
=== never written
.reg x
alu[gprA_0, --, B, x]
br[firmware_done#]
