# All that needs nixpkgs. The default package never imports this file.
pkgs:
let
  python = pkgs.python312.withPackages (packages: [ packages.pip ]);
  # Wheels expect these from the host.
  LD_LIBRARY_PATH = pkgs.lib.makeLibraryPath [ pkgs.stdenv.cc.cc pkgs.zlib ];
in
{
  # For toolchain.nix: what `nix run .#prefetch` would add to the store, made by the same code inside Nix.
  obtain =
    { name, sha256, mode }:
    pkgs.runCommand name
      {
        inherit LD_LIBRARY_PATH;
        nativeBuildInputs = [ python pkgs.cacert ];
        impureEnvVars = pkgs.lib.fetchers.proxyImpureEnvVars ++ [ "PIP_INDEX_URL" ];
        outputHash = sha256;
        outputHashAlgo = "sha256";
        outputHashMode = mode;
      }
      ''
        HOME=$TMPDIR python3 ${./.}/prefetch.py --only ${name}
      '';

  shell = pkgs.mkShell {
    inherit LD_LIBRARY_PATH;
    packages = [ python pkgs.git pkgs.gnumake ];
  };
}
