# The locked compilers, and a way to run Python with them. Nothing here comes from the host or from nixpkgs.
{
  system,
  locked,
  # A fixed-output path depends on its name and hash alone, so a function that downloads it would serve as well.
  obtain ?
    { name, sha256, mode }:
    derivation {
      inherit system name;
      # There is not even a shell to print with. Nix reports the program that it could not start.
      builder = "/The toolchain is not in the Nix store yet. Run: nix run .#prefetch";
      outputHash = sha256;
      outputHashAlgo = "sha256";
      outputHashMode = mode;
      preferLocalBuild = true;
    },
}:
let
  inherit (builtins) concatMap elem filter head listToAttrs match;

  conda = obtain {
    name = "ssd-kernels-python";
    sha256 = locked.conda_tree_sha256;
    mode = "recursive";
  };
  glibc = "${conda}/x86_64-conda-linux-gnu/sysroot/lib64";
  loader = "${glibc}/ld-linux-x86-64.so.2";

  runPython =
    name: args: attributes:
    derivation (
      {
        inherit system name;
        builder = loader;
        args = [ "${conda}/bin/python3.12" "-B" "-s" "-u" ] ++ args;
        LD_LIBRARY_PATH = "${glibc}:${conda}/lib";
        PYTHONHASHSEED = "0";
        PYTHONUTF8 = "1";
      }
      // attributes
    );

  unpack =
    name: wheels:
    let
      file = wheel: obtain { name = wheel.file; inherit (wheel) sha256; mode = "flat"; };
    in
    runPython name ([ ./unpack_wheels.py loader "${conda}/bin/patchelf" ] ++ map file wheels) { };

  # A wheel with `only_for` takes the place of the usual one on those targets.
  wheelsFor =
    target: pattern:
    let
      wheels = filter (wheel: match pattern wheel.name != null) locked.wheels;
      own = filter (wheel: elem target (wheel.only_for or [ ])) wheels;
    in
    if own != [ ] then own else filter (wheel: !wheel ? only_for) wheels;
  unpackFor =
    name: pattern: target:
    let
      wheels = wheelsFor target pattern;
    in
    unpack "${name}-${(head wheels).version}" wheels;

  versionsOf =
    { name, version, only_for ? null, ... }:
    map (label: { name = label; value = version; }) (
      if only_for == null then [ name ] else map (target: "${name} for ${target}") only_for
    );
in
{
  inherit runPython;
  cudaFor = unpackFor "ptxas-and-nvrtc" "nvidia-.*";
  auditLibraries = unpack "audit-libraries" locked.audit_wheels;
  tritonFor = unpackFor "triton" "triton";
  versions = listToAttrs (concatMap versionsOf (locked.wheels ++ locked.conda));
}
