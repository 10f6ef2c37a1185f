# Turns the ```cpp blocks of a Markdown page into one C++ file, named by the variable `output`.
#
# The blocks form one function body, each in a scope inside that of the block before. Comments before a block:
#   <!-- file scope -->            it goes before the function
#   <!-- not compiled -->          it is left out
#   <!-- given: DECLARATIONS -->   what it assumes, which the page does not show

function emit(code) {
  code = "#line " NR " \"" FILENAME "\"\n" code "\n"
  if (place == "file") file_scope = file_scope code
  if (place == "body") body = body code
}

function open_scope() {
  if (place == "body") closers = closers "}"
  if (place == "body") emit("{")
}

BEGIN { place = "body" }
{ sub(/\r$/, "") }

inside && /^ *```/ { inside = 0; place = "body"; given = ""; next }
inside && /^ *#include/ { if (place != "none") includes = includes $0 "\n"; next }
inside { sub(/^int main\(/, "int main_" NR "("); emit($0); next }

/^ *<!-- file scope -->/ { place = "file" }
/^ *<!-- not compiled -->/ { place = "none" }
/^ *<!-- given:/ { sub(/^ *<!-- given:/, ""); sub(/--> *$/, ""); given = given $0 }
/^ *```(cpp|c\+\+)/ { inside = 1; open_scope(); emit(given); open_scope() }

END {
  print "#include <dtensor/dtensor.hpp>\n" includes > output
  print "namespace dt = dtensor;\nusing Tensor = dt::TensorWithLayout<dt::Cpu>;" > output
  print "extern dt::Runtime<dt::Cpu> cpu;\n" file_scope "void samples() {\n" body closers "}" > output
}
