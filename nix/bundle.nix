# One derivation for each target, operation and language, given only the files that it reads; then one to assemble them.
{ toolchain }:
let
  inherit (builtins) any attrNames concatMap concatStringsSep elem filter head isList listToAttrs match pathExists readFile;

  root = ../.;
  package = "torch-ext/ssd_kernels";
  config = builtins.fromTOML (readFile ../build.toml);
  inherit (config) general;

  # The files whose paths match one of the patterns. A folder that holds none of them leaves no trace.
  select =
    name: patterns:
    let
      relative = path: builtins.substring (builtins.stringLength (toString root) + 1) (-1) (toString path);
      wanted =
        path: type:
        if type == "directory" then
          let
            entries = builtins.readDir path;
          in
          any (entry: wanted "${path}/${entry}" entries.${entry}) (attrNames entries)
        else
          any (pattern: match pattern (relative path) != null) patterns;
    in
    builtins.path { inherit name; path = root; filter = wanted; };

  namesIn =
    folder: pattern: filter (name: match pattern name != null) (attrNames (builtins.readDir (root + "/${folder}")));
  captures = pattern: file: map head (filter isList (builtins.split pattern (readFile (root + "/${file}"))));

  forEach = names: value: listToAttrs (map (name: { inherit name; value = value name; }) names);
  smName = capability: "sm_${builtins.replaceStrings [ "." ] [ "" ] capability}";

  targetsFile = "${package}/runtime/targets.py";
  allTargets = captures "\\(\"((sm_|gfx)[0-9a-f]+)\", " targetsFile;
  # What `pattern` captures in the target's row, after its name.
  inRow = target: pattern: captures "\\(\"${target}\", ${pattern}" targetsFile;
  capabilitiesOf =
    target: filter builtins.isString (concatMap (builtins.split " ") (inRow target "\"([0-9. ]+)\""));

  operations = filter (name: pathExists (root + "/${package}/${name}/routes.py")) (namesIn package ".*");

  languagesOf =
    target: operation:
    let
      has = folder: pattern: namesIn folder pattern != [ ];
      hasCuda = pathExists (root + "/csrc/${operation}") && has "csrc/${operation}" "sm[0-9]+";
    in
    (if has "${package}/${operation}" ".*_kernels?\\.py" then [ "triton" ] else [ ])
    ++ (if match "sm_.*" target != null && hasCuda then [ "cuda" ] else [ ]);

  # An operation, and each other one that its `files` import with `from ..other`, directly or not.
  withImported =
    files: operation:
    let
      importsOf = folder: concatMap (file: captures "from \\.\\.([a-z0-9_]+)" "${folder}/${file}") (namesIn folder files);
      keyed = map (key: { inherit key; });
    in
    map (item: item.key) (
      builtins.genericClosure {
        startSet = keyed [ operation ];
        operator = item: keyed (filter (name: elem name operations) (importsOf "${package}/${item.key}"));
      }
    );

  # The folders of csrc/ from which an operation's Hopper kernels include headers.
  includedBy =
    operation:
    let
      folder = "csrc/${operation}/sm90";
      files = if pathExists (root + "/${folder}") then namesIn folder ".*\\.cuh?" else [ ];
    in
    concatMap (file: captures "#include \"([a-z0-9_]+)/" "${folder}/${file}") files;

  compilerFiles = "nix/(bytecode|compile_routes|nvrtc|ptxas|sources)\\.py";
  compilerSources = select "compiler-sources" [ compilerFiles ];

  sourcesOf =
    operation: language:
    let
      files = if language == "triton" then "(routes|.*_kernels?)\\.py" else "routes\\.py";
    in
    select "${operation}-${language}-sources" (
      [ compilerFiles "${package}/runtime/(abi|route|targets)\\.py" ]
      ++ map (name: "${package}/${name}/${files}") (withImported files operation)
      ++ {
        triton = [ "${package}/runtime/(compiler|triton_math)\\.py" ];
        cuda = map (name: "csrc/${name}/.*") ([ operation "ptx" "common" ] ++ includedBy operation);
      }.${language}
    );
  # As attributes, these are selected once for all targets.
  selected = forEach operations (operation: forEach [ "triton" "cuda" ] (sourcesOf operation));

  compile =
    target: operation: language:
    let
      sources = selected.${operation}.${language};
      ptxOf = if language == "triton" then inRow target "[^)]*ptx_of=\"([a-z0-9_]+)\"" else [ ];
      PYTHONPATH = if language == "triton" && ptxOf == [ ] then toolchain.tritonFor target else "";
    in
    toolchain.runPython "${general.name}-${target}-${operation}-${language}"
      (
        [ "${sources}/nix/compile_routes.py" sources (toolchain.cudaFor target) operation target language ]
        ++ map (other: compile other operation language) ptxOf
      )
      {
        inherit PYTHONPATH;
        PYTHONPYCACHEPREFIX = toolchain.runPython "bytecode" [ "${compilerSources}/nix/bytecode.py" ] { inherit PYTHONPATH; };
        TRITON_CACHE_DIR = "triton-cache";
        allowedReferences = [ ];
      };

  compileAll =
    target:
    concatMap (operation: map (compile target operation) (languagesOf target operation)) operations;
in
{
  inherit allTargets;
  defaultTargets = map smName config.torch-noarch.cuda_capabilities ++ config.torch-noarch.rocm_archs;

  # Each target by its own name, and by those of the GPUs that load its code, such as sm_89.
  targetsByName = listToAttrs (
    concatMap (
      target: map (name: { inherit name; value = target; }) ([ target ] ++ map smName (capabilitiesOf target))
    ) allTargets
  );

  bundle =
    targets:
    let
      compiled = concatMap compileAll targets;
      sources = select "bundle-sources" [ "nix/(assemble|sources)\\.py" "${package}/.*\\.py" ];
      settings = builtins.toJSON { inherit general targets; toolchain = toolchain.versions; };
      assembled = toolchain.runPython "${general.name}-${toString general.version}" (
        [ "${sources}/nix/assemble.py" sources settings ] ++ compiled
      ) { allowedReferences = [ ]; };
    in
    # `steps` is for scripts/reproduce: `nix build --rebuild` would run the last one alone.
    # It is plain text because Nix 2.8's evaluation cache garbles a string that refers to several derivations.
    assembled // {
      steps = builtins.unsafeDiscardStringContext (
        concatStringsSep "\n" (map (step: step.drvPath) (compiled ++ [ assembled ]))
      );
    };

  audit =
    bundle:
    let
      sources = select "audit-sources" [ "harness/ssd_qualify/([^/]*|(audit|bundle|commands|emulator|evidence|hub|run|tune)/.*)\\.py" ];
    in
    toolchain.runPython "${general.name}-audit" [ ./check_audit.py bundle ] {
      PYTHONPATH = "${sources}/harness:${toolchain.auditLibraries}:${toolchain.tritonFor "sm_90a"}";
    };
}
