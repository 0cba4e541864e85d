/* Puts the code that an uncontended shim runs side by side.
 *
 * The kernel maps an executable 64 KiB at a time, and those faults are most of what a shim costs.
 * A pattern that matches nothing is harmless. To renew the list, run a shim under callgrind with
 * --dump-before=execve, and look its functions up in the linker's map (-Wl,-Map).
 */
SECTIONS {
  .text.hot : {
    *crt1.o(.text*) *crti.o(.text*) *crtbegin*.o(.text*) *(.text.main)

    /* glibc: start-up, malloc, string functions and system calls */
    *libc.a:libc-start.o(.text*) *libc.a:libc-tls.o(.text*) *libc.a:libc_*.o(.text*) *libc.a:init-*.o(.text*)
    *libc.a:dl-support.o(.text*) *libc.a:dl-tunables.o(.text*) *libc.a:dl-tls*.o(.text*) *libc.a:dl-load.o(.text*)
    *libc.a:dl-debug.o(.text*) *libc.a:dl-early*.o(.text*) *libc.a:dl-find_object.o(.text*)
    *libc.a:dl-origin.o(.text*) *libc.a:dl-reloc*.o(.text*) *libc.a:elision-conf.o(.text*)
    *libc.a:ctype-info.o(.text*) *libc.a:cxa_atexit.o(.text*) *libc.a:errno-loc.o(.text*) *libc.a:*jmp.o(.text*)
    *libc.a:pthread_mutex_*lock.o(.text*) *libc.a:pthread_mutex_conf.o(.text*)
    *libc.a:malloc.o(.text*) *libc.a:*brk.o(.text*) *libc.a:mprotect.o(.text*)
    *libc.a:mem???.o(.text*) *libc.a:mem????.o(.text*) *libc.a:str???.o(.text*) *libc.a:str????.o(.text*)
    *libc.a:st[pr]*c[mp][py].o(.text*) *libc.a:strchrnul.o(.text*) *libc.a:strncase*.o(.text*)
    *libc.a:strcasecmp_l.o(.text*) *libc.a:rawmemchr*.o(.text*) *libc.a:wcs*len.o(.text*) *libc.a:wmem???.o(.text*)
    *libc.a:mem*-avx*.o(.text*) *libc.a:mem*-evex*.o(.text*) *libc.a:strlen-*.o(.text*) *libc.a:strcspn-*.o(.text*)
    *libc.a:str*chr*-avx2.o(.text*) *libc.a:str*chr*-evex.o(.text*)
    *libc.a:strncmp-avx2.o(.text*) *libc.a:strncmp-evex.o(.text*)
    *libc.a:access.o(.text*) *libc.a:canonicalize.o(.text*) *libc.a:clock_gettime.o(.text*) *libc.a:close.o(.text*)
    *libc.a:exec*.o(.text*) *libc.a:fcntl*.o(.text*) *libc.a:flock.o(.text*) *libc.a:get???.o(.text*)
    *libc.a:get*uid.o(.text*) *libc.a:getrandom.o(.text*) *libc.a:getrlimit64.o(.text*) *libc.a:lseek64.o(.text*)
    *libc.a:open*64.o(.text*) *libc.a:pread*.o(.text*) *libc.a:pwrite64.o(.text*) *libc.a:read.o(.text*)
    *libc.a:readlink.o(.text*) *libc.a:sigaction.o(.text*) *libc.a:signal.o(.text*) *libc.a:syscall.o(.text*)
    *libc.a:statx.o(.text*) *libgcc_eh.a:unwind-dw2-fde*.o(.text*)

    /* Rust's standard library, and our own layers from the shim down */
    *(.text.*3std4path* .text.*3std2fs* .text.*3sys2fs* .text.*3std3env* .text.*3sys3env* .text.*3sys4args*)
    *(.text.*3std4time* .text.*4unix4time* .text.*4unix2fs* .text.*5c_str* .text.*6memchr* .text.*set_hook*)
    *(.text.*7raw_vec* .text.*___rust_*alloc* .text.*3nix* .text.*6rustix* .text.*3fs2*)
    *(.text.*12git_throttle3sys* .text.*12git_throttle6policy* .text.*12git_throttle6config*)
    *(.text.*12git_throttle4pool* .text.*12git_throttle4shim* .text.*12git_throttle3log* .text.*12git_throttle3git*)
    *(.text.*git_throttle..pool* .text.*git_throttle..config* .text.*git_throttle..policy*)
    *(.text.*alloc..vec..Vec?LT?T* .text.*alloc..string..String?u20?as* .text.*6String*5Clone*)
    *(.text.*8converts9from_utf8* .text.*5Error4kind* .text.*fs2..FileExt* .text.ceil .text.floor)
    *(.text.*join_generic_copy* .text.*slice..Concat* .text.*ConvertVec* .text.*14extend_trusted*)
    *(.text.*map..Map*4next* .text.*GenericShunt*4next* .text.*into_iter..IntoIter*4fold*)
  }
} INSERT BEFORE .text;
