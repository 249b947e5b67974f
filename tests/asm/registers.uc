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
=== a return to just past a label keeps what is needed there
.reg link kept
immed[kept, 5]
immed[link, (back# + 1)]
rtn[link]
back#: immed[kept, 9]
alu[$0, --, B, kept]
br[firmware_done#]
=== so does a return to a computed address
.reg link kept
immed[kept, 5]
load_addr[link, back#]
alu[link, link, +, 1]
rtn[link]
back#: immed[kept, 9]
alu[$0, --, B, kept]
br[firmware_done#]
=== a volatile register is not shared
.areg first second third
.reg volatile fourth
.use first
#for R [first, second, third, fourth]
    immed[R, 1]
#endloop
br[firmware_done#]
=== two names for one register
.areg a 5 b 5
immed[a, 1]
immed[b, 2]
alu[$0, --, B, a]
br[firmware_done#]
=== transfer registers that do not hold what is expected
.reg $written $early
immed[$written, 3]
alu[gprA_1, --, B, $written]
mem[read32, $early, *l$index1[2], 0, 1], ctx_swap[sig1]
br[firmware_lookup#], defer[1]
    load_addr[gprB_0, back#]
back#: alu[gprA_1, --, B, $early]
br[firmware_done#]
=== a neighbour's register has no name
.reg n$x
---
=== scopes shadow, and registers are reused
    immed[gprA_0, 0x1]
    immed[gprB_0, 0x2]
    immed[gprA_1, 0x3]
    immed[gprB_1, 0x4]
    alu[$xfer_0, gprA_1, +, gprB_1]
    alu[$xfer_0, --, B, gprB_0]
    immed[gprB_0, 0x5]
    alu[$xfer_0, gprA_0, +, gprB_0]
    br[firmware_done#]

=== placement
    immed[gprA_7, 0x1]
    immed[gprB_1, 0x2]
    alu[gprA_0, gprA_7, +, gprB_1]
    alu[gprB_0, gprA_0, +, gprB_1]
    br[firmware_done#]

=== transfer registers and signals
warning: it is not settled that the firmware leaves signal 2 free; signal 1 is
 --> test.uc:6:1
  |
6 | mem[write32, $b, *l$index1[2], 8, 1], ctx_swap[out]
  | ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^

    mem[read32, $xfer_0, *l$index1[2], 0x0, 2], sig_done[sig1]
    immed[$xfer_2, 0x0]
    mem[write32, $xfer_2, *l$index1[2], 0x8, 1], ctx_swap[sig2]
    ctx_arb[sig1]
    alu[$xfer_3, --, B, $xfer_1]
    br[firmware_done#]

=== a value that a helper must not destroy
    immed[gprA_12, 0x1]
    immed[gprB_1, 0x2]
    alu[gprB_22, gprA_12, +, gprB_1]
    br[firmware_lookup#], defer[1]
        load_addr[gprB_0, L3077#]
L3077#:
    alu[gprA_0, --, B, gprA_12]
    br[firmware_done#]

=== a value that a subroutine must not destroy
    immed[gprA_0, 0x1]
    br[L3077#], defer[1]
        load_addr[gprB_0, L3075#]
L3075#:
    alu[$xfer_0, --, B, gprA_0]
    br[firmware_done#]
L3077#:
    immed[gprA_1, 0x2]
    alu[$xfer_1, --, B, gprA_1]
    rtn[gprB_0]

=== three registers that each pair with the other two
error: no assignment of registers to banks suits these instructions
 --> test.uc:5:1
  |
5 | alu[T, Q, +, S]
  | ^^^^^^^^^^^^^^^ `Q` and `S` must be in opposite banks
  |
 ::: test.uc:2:1
  |
2 | alu[T, Q, +, R]
  | --------------- `Q` and `R` must be in opposite banks
  |
 ::: test.uc:4:1
  |
4 | alu[T, R, +, S]
  | --------------- `R` and `S` must be in opposite banks
  |
  = help: an instruction reads one register of each bank; copy one of them with `alu[copy, --, B, register]`

=== a conflict with a placement
error: no assignment of registers to banks suits these instructions
 --> test.uc:2:1
  |
2 | alu[x, x, +, gprA_1]
  | ^^^^^^^^^^^^^^^^^^^^ `x` and `gprA_1` must be in opposite banks
  |
 ::: test.uc:1:1
  |
1 | .areg x
  | ------- `x` is placed in bank A
  |
  = help: an instruction reads one register of each bank; copy one of them with `alu[copy, --, B, register]`

=== too many at once
error: out of registers: no register in bank A is free for `r46`
 --> test.uc:3:10
  |
3 |     .reg r/**/N
  |          ^^^^^^
  |
 ::: test.uc:2:1
  |
2 | #while (N < 47)
  | --------------- in this loop
  |
 ::: test.uc:4:5
  |
4 |     immed[r/**/N, N]
  |     ---------------- first used here
  |
  = help: a program has 23 registers in each bank

=== a command that needs an order
error: this command moves 2 transfer registers, but the run from `$a` has 1
 --> test.uc:2:13
  |
2 | mem[read32, $a, *l$index1[2], 0, 2], ctx_swap[sig1]
  |             ^^
  |
  = help: list consecutive registers with `.xfer_order`, or declare an array

=== orders that contradict each other
error: putting `$a` after `$b` contradicts an earlier order
 --> test.uc:2:16
  |
2 | .xfer_order $b $a
  |                ^^

=== out of scope
error: there is no register `x` here
 --> test.uc:4:7
  |
4 | immed[x, 0]
  |       ^
  |
  = help: declare it with `.reg x`

=== declared twice
error: `X` is already declared in this scope
 --> test.uc:1:8
  |
1 | .reg x X
  |        ^
  |
 ::: test.uc:1:6
  |
1 | .reg x X
  |      - first declared here
  |
  = help: open a scope with `.begin` to shadow it

=== scopes that do not nest
error: expected `.endlocal` before this `.end`
 --> test.uc:3:1
  |
3 | .end
  | ^^^^
  |
 ::: test.uc:2:1
  |
2 | .local x
  | ------ this is still open

=== never written
warning: `x` is read before anything writes it
 --> test.uc:2:20
  |
2 | alu[gprA_0, --, B, x]
  |                    ^

    alu[gprA_0, --, B, gprA_0]
    br[firmware_done#]

=== a return to just past a label keeps what is needed there
    immed[gprA_0, 0x5]
    load_addr[gprB_0, L3076#]
    rtn[gprB_0]
    immed[gprA_0, 0x9]
L3076#:
    alu[$xfer_0, --, B, gprA_0]
    br[firmware_done#]

=== so does a return to a computed address
    immed[gprA_0, 0x5]
    load_addr[gprB_0, L3076#]
    alu[gprB_0, gprB_0, +, 0x1]
    rtn[gprB_0]
L3076#:
    immed[gprA_0, 0x9]
    alu[$xfer_0, --, B, gprA_0]
    br[firmware_done#]

=== a volatile register is not shared
    immed[gprA_0, 0x1]
    immed[gprA_1, 0x1]
    immed[gprA_1, 0x1]
    immed[gprB_0, 0x1]
    br[firmware_done#]

=== two names for one register
warning: `a` is overwritten through `b`, which is also gprA_5
 --> test.uc:4:16
  |
4 | alu[$0, --, B, a]
  |                ^
  |
 ::: test.uc:3:1
  |
3 | immed[b, 2]
  | ----------- overwritten here

    immed[gprA_5, 0x1]
    immed[gprA_5, 0x2]
    alu[$xfer_0, --, B, gprA_5]
    br[firmware_done#]

=== transfer registers that do not hold what is expected
warning: `$written` is read before any command fills it
 --> test.uc:3:20
  |
3 | alu[gprA_1, --, B, $written]
  |                    ^^^^^^^^
  |
  = help: what a program writes to a transfer register cannot be read back

warning: `$early` is needed after a helper call, which no transfer register survives
 --> test.uc:7:27
  |
7 | back#: alu[gprA_1, --, B, $early]
  |                           ^^^^^^
  |
  = help: copy it to a general-purpose register first

    immed[$xfer_0, 0x3]
    alu[gprA_1, --, B, $xfer_0]
    mem[read32, $xfer_0, *l$index1[2], 0x0, 1], ctx_swap[sig1]
    br[firmware_lookup#], defer[1]
        load_addr[gprB_0, L3077#]
L3077#:
    alu[gprA_1, --, B, $xfer_0]
    br[firmware_done#]

=== a neighbour's register has no name
error: `n$x` cannot be the name of a register
 --> test.uc:1:6
  |
1 | .reg n$x
  |      ^^^
